"""`live`: a source's newest frame goes to the model, and each result to the terminal, the page and the recorder."""
