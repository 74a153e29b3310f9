"""Fine-tune with LoRA, merge, and give bits to the layers that mattered in training.

python finetune_merge_quantize.py MODEL TEXT_FILE OUTPUT    (a .txt file; needs peft)
"""

import sys
from pathlib import Path

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from hf_mixq import MixedQuantConfig, SensitivityCallback

name, text, output = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
statistics, merged = output / "statistics.safetensors", output / "merged"

tokenizer = AutoTokenizer.from_pretrained(name)
ids = tokenizer(text.read_text(encoding="utf-8"), return_tensors="pt")["input_ids"][0]
rows = [{"input_ids": row, "labels": row} for row in ids.split(128) if len(row) == 128]
base = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
model = get_peft_model(base, LoraConfig(r=8, target_modules="all-linear"))
arguments = TrainingArguments(str(output / "trainer"), max_steps=16, per_device_train_batch_size=2, save_strategy="no")
Trainer(model, arguments, train_dataset=rows, callbacks=[SensitivityCallback(statistics)]).train()

model.merge_and_unload().bfloat16().save_pretrained(merged)
tokenizer.save_pretrained(merged)

config = MixedQuantConfig(target_bpw=4.5, sensitivity=statistics, dataset=text, num_samples=32)
AutoModelForCausalLM.from_pretrained(merged, quantization_config=config).save_pretrained(output / "quantized")
