"""Load a saved checkpoint with hf-mixq's fast modules, and ask it something: python chat.py CHECKPOINT"""

import sys

from transformers import AutoTokenizer

import hf_mixq

model, tokenizer = hf_mixq.load(sys.argv[1], device_map="auto"), AutoTokenizer.from_pretrained(sys.argv[1])
question = "What is the capital of France, and what is it known for?"
chat = [{"role": "user", "content": question}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
output = model.generate(**inputs.to(model.device), max_new_tokens=60, do_sample=False)
print(f"Q: {question}\nA: {tokenizer.decode(output[0, inputs['input_ids'].shape[1] :], skip_special_tokens=True)}")
