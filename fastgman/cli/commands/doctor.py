"""Show the device, the versions, and what runs each op of a step. It can also tune the kernels for this GPU."""

import json
from argparse import ArgumentParser, Namespace

from ...config.rules import integer
from ...config.sizes import height_and_width
from ...errors import SettingError
from .. import flags
from ..settings import add_settings, config_of

_USUAL_SIDE, _USUAL_CLASSES = 32, 10


def add_flags(command: ArgumentParser) -> None:
    command.usage = "fastgman doctor [--channels N] [--classes N] [--tune] [--afresh] [--json] [--SETTING VALUE ...]"
    command.add_argument("--channels", type=int, choices=(1, 3, 4), default=1, help="of the images (default: 1)")
    command.add_argument("--classes", type=int, metavar="N", help=f"with --conditional (default: {_USUAL_CLASSES})")
    command.add_argument("--tune", action="store_true", help="search each kernel's tiles, and keep the fastest")
    command.add_argument("--afresh", action="store_true", help="forget this device's plan, and try each op again")
    command.add_argument("--json", action="store_true", help="print JSON, with whole signatures and every timing")
    flags.add_device(command)
    add_settings(command)


def run(args: Namespace) -> None:
    config = config_of(args)
    if args.classes is not None and not config.conditional:
        raise SettingError("--classes needs --conditional")
    count = _USUAL_CLASSES if args.classes is None else integer(2).check("--classes", args.classes)
    from ...models.spec import RunSpec
    from ...utils.devices import choose_device
    from ..doctor import as_text, examine

    shape = (args.channels, *height_and_width(config.image_size or _USUAL_SIDE))
    spec = RunSpec(config, shape, classes=tuple(map(str, range(count))) if config.conditional else ())
    report = examine(spec, choose_device(args.device), args.afresh, args.tune, progress=True)
    print(json.dumps(report, indent=1) if args.json else as_text(report))
