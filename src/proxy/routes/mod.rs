//! What the proxy does with each kind of request.

pub mod admin;
pub mod body;
mod exchange;
pub mod forward;
mod listing;
pub mod objects;
mod reference;
