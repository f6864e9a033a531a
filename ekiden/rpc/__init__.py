"""The gRPC stubs generated from proto/, and the translation to and from the core types."""
