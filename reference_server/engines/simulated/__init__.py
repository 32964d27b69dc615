"""An engine without a model, which recognises and translates only the bundled clips."""
