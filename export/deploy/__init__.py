"""What serves an export: its command, model card and Kubernetes manifests."""
