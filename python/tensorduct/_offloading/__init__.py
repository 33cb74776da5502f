"""Running a model whose weights stay in their files."""
