"""The IR, the frontend that makes it and the backends that lower it."""
