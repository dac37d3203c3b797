"""Named arrays that outlive sessions: publishing, attaching, and keeping them on disk."""
