"""Quantize a model and save it: python quantize.py MODEL OUTPUT [SAMPLES]"""

import sys

from transformers import AutoModelForCausalLM

from hf_mixq import MixedQuantConfig

name, output, *samples = sys.argv[1:]
config = MixedQuantConfig(target_bpw=4.5, num_samples=int(samples[0]) if samples else 128)
model = AutoModelForCausalLM.from_pretrained(name, quantization_config=config, device_map="auto")
model.save_pretrained(output)
print(f"Saved {model.get_memory_footprint() / 1e6:.1f} MB to {output}")
