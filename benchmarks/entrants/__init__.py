"""One module per engine, with one function per race that it enters."""
