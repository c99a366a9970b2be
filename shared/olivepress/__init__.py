"""Turn a Hugging Face model into a small, fast ONNX Runtime GenAI bundle that is proven against its source."""

from olivepress.basics.errors import CheckFailed, OlivepressError, UsageError
from olivepress.basics.telemetry import silence_runtimes
from olivepress.commands.bench import bench
from olivepress.commands.build import build
from olivepress.commands.build_all import build_all
from olivepress.commands.classify import classify
from olivepress.commands.clean import clean
from olivepress.commands.listing import list_recipes, package_config
from olivepress.commands.new import new
from olivepress.commands.parity import parity
from olivepress.commands.publish import publish
from olivepress.commands.quantize import quantize
from olivepress.commands.run import chat, run
from olivepress.commands.search import search
from olivepress.commands.trace import trace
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
    "build_all",
    "chat",
    "classify",
    "clean",
    "list_recipes",
    "new",
    "package_config",
    "parity",
    "publish",
    "quantize",
    "run",
    "search",
    "trace",
    "transcribe",
    "transcripts",
    "verify",
    "write_transcripts",
]
