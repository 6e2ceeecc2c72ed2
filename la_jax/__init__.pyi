from . import demo as demo
from . import prompts as prompts
from .config import Config as Config
from .config import Options as Options
from .decoding.generate import Generation as Generation
from .decoding.generate import generate as generate
from .errors import LaJaxError as LaJaxError
from .loading import load as load
from .locator import Locator as Locator
from .model.composite import LocateAnything as LocateAnything
from .model.moonvit import MoonViT as MoonViT
from .model.projector import Projector as Projector
from .model.qwen2 import Qwen2 as Qwen2
from .modes import MODES as MODES
from .modes import Fallback as Fallback
from .modes import Mode as Mode
from .ops.weights import unpack as unpack
from .processing.frames import read_frames as read_frames
from .processing.images import Frame as Frame
from .processing.inputs import Inputs as Inputs
from .processing.inputs import prepare as prepare
from .processing.patches import to_patches as to_patches
from .result import Result as Result
from .runtime.scene import Scene as Scene

__version__: str
