"""Real models for the tests. A Hub mirror may serve some of them and refuse others."""

import pytest
from huggingface_hub.errors import HfHubHTTPError

from tercet_engine import LoadError
from tercet_engine.checkpoints.checkpoint import Checkpoint


def first_served(*models):
    """The first of these that downloads. If the Hub refuses them all, the test is skipped."""
    refusals = []
    for model in models:
        try:
            Checkpoint(model).weight_files()
        except LoadError as error:
            if (status := _http_status(error)) not in (403, 404):
                raise
            refusals.append(f"{status} for {model}")
        else:
            return model
    pytest.skip(f"the Hub answered {' and '.join(refusals)}")


def _http_status(error):
    while error is not None and not isinstance(error, HfHubHTTPError):
        error = error.__cause__
    return error and error.response.status_code
