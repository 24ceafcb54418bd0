"""``clfreq serve``."""

from __future__ import annotations

import argparse
import logging
import os
from dataclasses import replace
from pathlib import Path

from clfreq.core.errors import ControlError, InputError, say
from clfreq.keeper import service, site


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", type=Path, metavar="FILE", help=f"the site's rules (default: {site.DEFAULT_PATH})")
    metrics = "keep Prometheus metrics in this file, for node_exporter's textfile collector"
    parser.add_argument("--metrics", type=Path, metavar="FILE", help=metrics)
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--install", action="store_true", help="set up, or upgrade, and start the systemd service")
    action.add_argument("--uninstall", action="store_true", help="stop and remove it")
    parser.add_argument("--root", type=Path, metavar="DIR", help="install into, or remove from, a node's image")


def _set_up(args: argparse.Namespace) -> None:
    from clfreq.keeper import install

    root = (args.root or Path("/")).absolute()
    if args.uninstall:
        kept = f"; {root / install.CONFIG} is kept"
        done = "the service is removed" if install.uninstall(root) else "the service was not installed"
        say(done + kept * (root / install.CONFIG).exists())
    elif install.install(root, args.config):
        say(f"the service is installed and started; its rules are in {root / install.CONFIG}")
    else:
        say(f"the service is installed in {root / install.COPY}, and starts when systemd next boots that system")


def run(args: argparse.Namespace) -> int:
    if args.root and not (args.install or args.uninstall):
        raise InputError("--root goes with --install or --uninstall")
    if args.metrics and (args.install or args.uninstall):
        raise InputError(f"the installed service takes no --metrics: put `metrics = FILE` in {site.DEFAULT_PATH}")
    mode = os.environ.get("CLFREQ_MODE", "").strip().lower()
    if mode not in ("", "control") and not args.root:
        raise ControlError(f"the service sets clocks, which CLFREQ_MODE={mode} forbids")
    if args.install or args.uninstall:
        _set_up(args)
    else:
        logging.basicConfig(format="clfreq: %(message)s")
        rules = site.read_site(args.config)
        service.serve(replace(rules, metrics=args.metrics or rules.metrics))
    return 0
