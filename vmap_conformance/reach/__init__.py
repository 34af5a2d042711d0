"""Which aten overloads and public names each op reaches, found by watching it run."""
