"""How the shim gets into an application: by the wrapper, by variables, or from Python."""
