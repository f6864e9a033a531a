"""Tells Ray a container's address, which is its host name. Ray would look for a route to the internet."""

import socket
import sys
from importlib.machinery import PathFinder


class _RayServices:
    def find_spec(self, name, path, target=None):
        if name != "ray._private.services":
            return None
        spec = PathFinder.find_spec(name, path)
        load = spec.loader.exec_module

        def exec_module(module):
            load(module)
            module.node_ip_address_from_perspective = lambda address=None: socket.gethostname()

        spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, _RayServices())
