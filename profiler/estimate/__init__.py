"""From a request to a prediction."""

from profiler.architecture.config import Config, load_config
from profiler.core.request import Prediction, Request
from profiler.engines.vllm import sizing


def predict(request: Request, config: Config | None = None) -> Prediction:
    """Raises InputError for what is not modelled."""
    return sizing.predict(request, config or load_config(request.model, request.settings.revision))
