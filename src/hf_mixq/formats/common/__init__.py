"""What the formats share: their base class, the common runtimes, and the checks of a folder of safetensors."""
