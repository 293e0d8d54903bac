"""One study for each verb. Studies compute; they neither print nor draw."""
