"""The pooled MySQL and MariaDB backend, over PyMySQL."""
