"""Errors whose messages are written for the person who runs Ekiden."""


class EkidenError(Exception):
    """A problem that the user can fix. Commands print its message and no traceback."""


class TransferError(Exception):
    """Pages could not be moved. The receiver computes them instead."""
