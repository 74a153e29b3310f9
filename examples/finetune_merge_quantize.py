"""Fine-tune with LoRA, merge, and give bits to the layers that mattered in training.

python finetune_merge_quantize.py MODEL TEXT_FILE OUTPUT    (a .txt file; needs peft)
"""

import sys
from pathlib import Path

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from hf_mixq import MixedQuantConfig, SensitivityCallback, quantize

name, text, output = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
statistics = output / "statistics.safetensors"

tokenizer = AutoTokenizer.from_pretrained(name)
ids = tokenizer(text.read_text(encoding="utf-8"), return_tensors="pt")["input_ids"][0]
samples = [{"input_ids": piece, "labels": piece} for piece in ids.split(128) if len(piece) == 128]
base = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
model = get_peft_model(base, LoraConfig(r=8, target_modules="all-linear"))
arguments = TrainingArguments(str(output / "trainer"), max_steps=16, per_device_train_batch_size=2, save_strategy="no")
Trainer(model, arguments, train_dataset=samples, callbacks=[SensitivityCallback(statistics)]).train()

config = MixedQuantConfig(target_bpw=4.5, sensitivity=statistics, dataset=text, num_samples=32)
quantize(model.merge_and_unload(), config).save_pretrained(output / "quantized")
