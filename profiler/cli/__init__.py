"""The `kvscope` command: options in, text out. A command imports its part of the api as it runs."""
