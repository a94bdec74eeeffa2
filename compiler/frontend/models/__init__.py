"""Model families: from `config.json` to layer specs, and from those to the IR."""
