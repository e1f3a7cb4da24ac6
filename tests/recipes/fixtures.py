"""Loads the suppliers in docs/recipes, and fakes the services that they call."""

import re
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

import httpx

RECIPES = Path(__file__).parents[2] / "docs/recipes"


def load_recipe(name):
    spec = spec_from_file_location(f"recipe_{name}", RECIPES / f"{name}.py")
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class FakeThirdParty(httpx.Client):
    """Responds to each "METHOD /path" from a list, repeating the last entry. An int is a status code."""

    def __init__(self, responses):
        super().__init__(base_url="https://third.test", transport=httpx.MockTransport(self.handle_request))
        self.responses, self.calls = responses, []

    def handle_request(self, request):
        self.calls.append(call := re.sub(r"(ord|sx)_\w+", "ORDER", f"{request.method} {request.url.path}"))
        response = self.responses[call].pop(0) if len(self.responses[call]) > 1 else self.responses[call][0]
        if isinstance(response, int):
            return httpx.Response(response, json={})
        return httpx.Response(200, **{"content" if isinstance(response, bytes) else "json": response})
