"""`purvey dev`: the embedded server with reloading, generated secrets and the fake markets."""
