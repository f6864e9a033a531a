"""The command's options. What is slow to import waits until it runs, so that `--help` is quick."""

import json

from ekidenctl.options import ConfigFile, Json


def check(config: ConfigFile = None, as_json: Json = False) -> None:
    """Check each kernel on this host's chips, at the model's shapes, and measure a hardware profile."""
    from ekiden.config.load import load_config
    from ekidenctl.check.report import make_report

    report = make_report(load_config(config))
    print(json.dumps(report.as_json(), indent=2) if as_json else report.as_yaml())
    report.require_agreement()
