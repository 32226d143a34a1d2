"""Any Python value as JSON, as text, as a digest, or in the form that a journal stores."""
