"""The scripts and styles that the report, the server's page and the live page share. `page.py` joins them."""
