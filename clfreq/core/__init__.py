"""Values and rules that every other package shares. Nothing here touches a file, a process or a GPU."""
