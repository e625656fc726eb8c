"""GPT-2 and the Llama family, from and to Hugging Face checkpoints. They need `jaxsparse[hf]`."""

from jaxsparse.models.calibration import sample_windows
from jaxsparse.models.checkpoints import load, save
from jaxsparse.models.evaluation import perplexity
from jaxsparse.models.generation import generate, stream
from jaxsparse.models.language_model import LanguageModel

__all__ = ["LanguageModel", "generate", "load", "perplexity", "sample_windows", "save", "stream"]
