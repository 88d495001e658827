"""The built page, in `static/`. Its source is in web/src."""
