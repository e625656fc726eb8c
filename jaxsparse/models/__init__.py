"""Language models and encoders, from and to Hugging Face checkpoints. They need `jaxsparse[hf]`."""

from jaxsparse.models.calibration import TextOptions
from jaxsparse.models.calibration_examples import ExampleOptions
from jaxsparse.models.checkpoints import load, save
from jaxsparse.models.comparison import compare
from jaxsparse.models.comparison_table import Comparison
from jaxsparse.models.encoder import Encoder
from jaxsparse.models.evaluation import perplexity
from jaxsparse.models.examples import Example
from jaxsparse.models.generation import generate, stream
from jaxsparse.models.language_model import LanguageModel
from jaxsparse.models.onnx_export.files import export
from jaxsparse.models.pruning import prune
from jaxsparse.models.result import PrunedModel
from jaxsparse.models.sampling import sample_windows

__all__ = [
    "Comparison",
    "Encoder",
    "Example",
    "ExampleOptions",
    "LanguageModel",
    "PrunedModel",
    "TextOptions",
    "compare",
    "export",
    "generate",
    "load",
    "perplexity",
    "prune",
    "sample_windows",
    "save",
    "stream",
]
