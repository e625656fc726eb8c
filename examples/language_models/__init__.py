"""GPT-2 and Llama in Flax, their Hugging Face checkpoints, and a script that prunes them."""
