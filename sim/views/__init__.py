"""Results as people read them. Each study has one Page, which every face shows."""
