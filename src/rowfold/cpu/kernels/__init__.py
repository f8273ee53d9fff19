"""The skeletons, each with the function that cuts its work into tasks."""
