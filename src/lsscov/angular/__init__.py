"""The theory of w(theta): projection and covariance (Eisenstein & Zaldarriaga 2001)."""
