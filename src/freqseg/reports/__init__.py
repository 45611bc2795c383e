"""Self-contained HTML pages and their figures. docs/reference/reports.md describes them."""
