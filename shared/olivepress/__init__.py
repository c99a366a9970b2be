"""Turn a Hugging Face model into a small, fast ONNX Runtime GenAI bundle that is proven against its source."""

from olivepress.basics.errors import CheckFailed, OlivepressError, UsageError
from olivepress.basics.telemetry import silence_runtimes
from olivepress.commands.bench import bench
from olivepress.commands.build import build
from olivepress.commands.clean import clean
from olivepress.commands.listing import list_recipes
from olivepress.commands.parity import parity
from olivepress.commands.quantize import quantize
from olivepress.commands.run import chat, run
from olivepress.commands.search import search
from olivepress.commands.transcribe import transcribe, transcripts, write_transcripts
from olivepress.commands.verify import verify
from olivepress.recipes import Recipe

silence_runtimes()

__all__ = [
    "CheckFailed",
    "OlivepressError",
    "Recipe",
    "UsageError",
    "bench",
    "build",
    "chat",
    "clean",
    "list_recipes",
    "parity",
    "quantize",
    "run",
    "search",
    "transcribe",
    "transcripts",
    "verify",
    "write_transcripts",
]
