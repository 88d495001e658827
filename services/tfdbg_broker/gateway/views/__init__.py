"""The routes through which the page reads recordings. `schemas` defines their requests and responses."""
