"""Show the device, the versions, and what runs each op of a step."""

import json
from argparse import ArgumentParser, Namespace

from .. import flags
from ..settings import add_settings, config_of

_USUAL_SIDE = 32


def add_flags(command: ArgumentParser) -> None:
    command.usage = "fastgman doctor [--channels N] [--afresh] [--json] [--SETTING VALUE ...]"
    command.add_argument("--channels", type=int, choices=(1, 3, 4), default=1, help="of the images (default: 1)")
    command.add_argument("--afresh", action="store_true", help="forget this device's plan, and try each op again")
    command.add_argument("--json", action="store_true", help="print JSON, with each op's whole signature")
    flags.add_device(command)
    add_settings(command)


def run(args: Namespace) -> None:
    config = config_of(args)
    from ...models.spec import RunSpec
    from ...utils.devices import choose_device
    from ..doctor import as_text, examine

    side = config.image_size or _USUAL_SIDE
    report = examine(RunSpec(config, (args.channels, side, side)), choose_device(args.device), args.afresh)
    print(json.dumps(report, indent=1) if args.json else as_text(report))
