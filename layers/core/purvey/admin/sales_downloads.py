"""The HTTP response for a sales export, shared by the order API and the desk."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from tempfile import TemporaryFile

from starlette.responses import RedirectResponse, Response, StreamingResponse
from starlette.types import Scope

from purvey.admin import sales_export, views
from purvey.admin.translations import Translator
from purvey.engine.ports import EXPIRING_OBJECT_PREFIX
from purvey.engine.services import Services

MAX_LAMBDA_BYTES = 4_000_000  # within Lambda's 6 MB base64 response limit
_LAMBDA_RESERVE_SECONDS = 8  # to compress and upload the file
_CHUNK_BYTES = 256 * 1024


def build_export_response(
    services: Services, scope: Scope, month: str, file_format: sales_export.Format, translator: Translator
) -> Response:
    """The file is complete before the response starts, so a failure never yields a truncated export."""
    name, mime = f"sales-{month}.{file_format}", sales_export.MIME_TYPES[file_format]
    titles = views.load_action_titles(services)
    is_on_lambda = "aws.event" in scope
    deadline = scope["purvey.invocation"].deadline - _LAMBDA_RESERVE_SECONDS if is_on_lambda else float("inf")
    with ExitStack() as stack:
        output = stack.enter_context(TemporaryFile())
        sales_export.write_export(
            services, output, month, file_format, translator, titles=titles, deadline=deadline
        )
        size = output.seek(0, 2)
        output.seek(0)
        if is_on_lambda and size > MAX_LAMBDA_BYTES:
            key = f"{EXPIRING_OBJECT_PREFIX}exports/{services.generate_token()}"
            services.bucket.put_file(key, output, name=name, mime=mime)
            if url := services.bucket.create_download_url(key):
                return RedirectResponse(url, 302, {"cache-control": "no-store"})
        stack.pop_all()

    def iter_chunks() -> Iterator[bytes]:
        with output:
            output.seek(0)
            yield from iter(partial(output.read, _CHUNK_BYTES), b"")

    headers = {
        "content-disposition": f'attachment; filename="{name}"',
        "content-length": str(size),
        "cache-control": "no-store",
    }
    return StreamingResponse(iter_chunks(), headers=headers, media_type=mime)
