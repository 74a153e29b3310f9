"""Compare sizes, then apply one of the maps: python plan_then_quantize.py MODEL TEXT_FILE OUTPUT"""

import sys

from transformers import AutoModelForCausalLM

import hf_mixq

name, text, output = sys.argv[1:]
calibration = {"dataset": text, "num_samples": 32}
document = hf_mixq.plan(name, [3.5, 4.5, 5.5], f"{output}-plan.json", config=hf_mixq.MixedQuantConfig(**calibration))
for label, found in document["maps"].items():
    print(f"{label} bits per weight: {found['file_bytes'] / 1e6:.1f} MB, predicted KL {found['predicted_kl']:.4f}")

# The same calibration settings find the measurement in the cache.
config = hf_mixq.MixedQuantConfig(plan=f"{output}-plan.json:4.5", **calibration)
AutoModelForCausalLM.from_pretrained(name, quantization_config=config).save_pretrained(output)
