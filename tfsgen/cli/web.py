"""Build an app that runs models in the browser, and serve it on this machine.

tfsgen web
tfsgen web --support=photos/
tfsgen web --model=runs/generator --model=runs/classifier
"""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TextIO

from absl import flags

from tfsgen.cli import common
from tfsgen.utils.errors import InputError

READY_MODELS = ("dam-omniglot", "matchinggan-omniglot", "mobilenet", "matchinggan-photos")


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_multi_string(
        "model", [], "A model or its tflite export, repeatable [the ready ones].", values
    )
    flags.DEFINE_multi_string(
        "support", [], "A dataset to start with. Its images go into the site.", values
    )
    flags.DEFINE_string("out", "dist/web", "The site's directory, for any static host.", values)
    flags.DEFINE_integer("port", 8000, "On localhost, or 0 for any.", 0, 65535, flag_values=values)
    flags.DEFINE_boolean("serve", True, "--noserve only builds.", values)


def run(values: flags.FlagValues, output: TextIO) -> None:
    from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

    from tfsgen.data.reader import read_support
    from tfsgen.export.web import SITE, build_site

    out = Path(values.out).expanduser()
    SITE.check(out)
    support = read_support(common.parse_paths(values.support))
    models = [common.load_model(name, None).stored for name in values.model or READY_MODELS]
    build_site(models, support, out)
    if not values.serve:
        common.print_summary([out], f"copy {out} to any static host")
        return
    handler = partial(SimpleHTTPRequestHandler, directory=str(out))
    try:
        server = ThreadingHTTPServer(("127.0.0.1", values.port), handler)
    except OSError as error:
        raise InputError(f"Cannot use port {values.port}: {error}. Set --port.") from error
    with server, suppress(KeyboardInterrupt):
        address = f"http://127.0.0.1:{server.server_port}/"
        common.print_summary([out], f"open {address} (Ctrl-C stops the server)")
        print(address, file=output, flush=True)
        server.serve_forever()
