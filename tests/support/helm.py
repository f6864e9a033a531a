"""The chart, rendered by Helm itself."""

import base64
import json
import subprocess
from pathlib import Path

import yaml

from ekiden.config.load import load_config

ROOT = Path(__file__).parents[2]
CHART = ROOT / "deploy/helm/ekiden"
EXAMPLES = {path.stem: path for path in sorted((CHART / "examples").glob("*.yaml"))}


class RefusedError(Exception):
    pass


def run(*command, text=None):
    done = subprocess.run(list(map(str, command)), input=text, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RefusedError(done.stderr)
    return done.stdout


def helm(*arguments, example=None, **values):
    """`values` lie over the example's."""
    files = ["--values", EXAMPLES[example]] if example else []
    return run("helm", *arguments, *files, "--values", "-", text=json.dumps(values))


class Release:
    def __init__(self, *flags, example=None, **values):
        self.text = helm("template", "demo", CHART, *flags, example=example, **values)
        self.objects = [one for one in yaml.load_all(self.text, yaml.CSafeLoader) if one]

    def all(self, kind):
        return [one for one in self.objects if one["kind"] == kind]

    def one(self, kind):
        (found,) = self.all(kind)
        return found

    @property
    def groups(self):
        return {group["groupName"]: group for group in self.one("RayCluster")["spec"]["workerGroupSpecs"]}

    @property
    def templates(self):
        """Every pod template, by its component, or for workers by their group."""
        owners = [*(one["spec"] for one in [*self.all("Deployment"), self.one("Job")])]
        owners.append(self.one("RayCluster")["spec"]["headGroupSpec"])
        named = {one["template"]["metadata"]["labels"]["app.kubernetes.io/component"]: one for one in owners}
        return {name: owner["template"] for name, owner in (named | self.groups).items()}

    def load_config(self, folder):
        """As a pod would, from its two files."""
        text = self.one("ConfigMap")["data"]["ekiden.yaml"]
        (folder / "ekiden.yaml").write_text(text.replace("/etc/ekiden", str(folder)))
        (folder / "secrets.yaml").write_bytes(base64.b64decode(self.one("Secret")["data"]["secrets.yaml"]))
        return load_config(folder / "ekiden.yaml")
