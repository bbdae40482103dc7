//! One host for many tenants who do not trust each other.
