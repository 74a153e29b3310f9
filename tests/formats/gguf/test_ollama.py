"""The card's command for Ollama, run against a server of our own. The judge is the prompt that it renders."""

import json
import os
import re
import shutil
import socket
import subprocess
import time
from http.client import HTTPConnection

import pytest

from hf_mixq.formats.gguf.ollama import go_template
from tests import tiny
from tests.llama_cpp import write_gguf_model

TURNS = "{% for m in messages %}[{{ m.role }}]`\n\"CONTENT'%s\\{{ eos_token }}{% endfor %}[assistant]"
TEMPLATES = {
    "plain": "{% if messages[0].role != 'system' %}It's me.{% endif %}" + TURNS.replace("CONTENT", "{{ m.content }}"),
    "parts": TURNS.replace("CONTENT", "{% for part in m.content %}{{ part.text }}{% endfor %}"),
}
CHAT = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello"), ("user", "Why?")]


def test_the_date_is_left_to_ollama():
    template = "It is {{ strftime_now('%B %d') + '.' }}" + TEMPLATES["plain"]
    assert go_template({"tokenizer.chat_template": template}).count('{{ "It is " }}{{ currentDate }}{{ ".') == 2


@pytest.fixture
def server(tmp_path):
    if not shutil.which("ollama"):
        pytest.skip("needs Ollama on the PATH")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = "{}:{}".format(*free.getsockname())
    environment = os.environ | {"OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": "1", "HOME": str(tmp_path)}
    with subprocess.Popen(["ollama", "serve"], env=environment, stderr=subprocess.DEVNULL) as process:
        while subprocess.run(["ollama", "list"], env=environment, capture_output=True).returncode:
            assert process.poll() is None
            time.sleep(0.2)
        yield environment
        process.terminate()


@pytest.mark.llama_cpp
@pytest.mark.parametrize("kind", TEMPLATES)
def test_ollama_prompts_as_the_chat_template_does(server, quantize, tmp_path, kind):
    folder, tokenizer = tiny.build("llama", tmp_path / "llama"), tiny.tokenizer()
    write_gguf_model(folder, tmp_path / "float.gguf", "BF16")
    (folder / "chat_template.jinja").write_text(TEMPLATES[kind])
    quantize(folder, bits="Q8_0", rounding="rtn", base_gguf=tmp_path / "float.gguf").save_pretrained(tmp_path / "out")
    command = re.search("^(printf .*) && ollama run", (tmp_path / "out/README.md").read_text(), re.MULTILINE)[1]
    subprocess.run(command, shell=True, check=True, cwd=tmp_path / "out", env=server)
    for chat in (CHAT, CHAT[1:], CHAT[1:2]):
        messages = [{"role": role, "content": text} for role, text in chat]
        request = {"model": "mixq", "messages": messages, "stream": False, "_debug_render_only": True}
        connection = HTTPConnection(server["OLLAMA_HOST"], timeout=60)
        connection.request("POST", "/api/chat", json.dumps(request))
        parts = [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in chat]
        wanted = tokenizer.apply_chat_template(
            parts if kind == "parts" else messages, chat_template=TEMPLATES[kind], tokenize=False
        )
        assert json.load(connection.getresponse())["_debug_info"]["rendered_template"] == wanted
