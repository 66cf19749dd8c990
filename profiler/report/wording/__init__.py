"""Every sentence that a user reads about a finding. Analysis hands over data, and no code reads the sentences."""
