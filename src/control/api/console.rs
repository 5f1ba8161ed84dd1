//! Serves the web console from the binary. Its policy lets it load and call nothing but this process.

use axum::response::{IntoResponse, Response};
use http::header;
use serde::Serialize;

use super::common::{Reply, Shared};
use crate::{
    placement::{Point, State, VnodeId},
    protocol::Code,
    transport::web::{Json, Path},
};

const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self' \
                      data:; frame-ancestors 'none'; base-uri 'none'; form-action 'none'";
const SLICES: u32 = 720;

macro_rules! files {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../../../console/", $name)))),*] };
}

fn serve(name: &str) -> Response {
    let files =
        files!["index.html", "console.css", "main.js", "api.js", "dom.js", "picture.js", "views.js", "forms.js"];
    let Some((_, text)) = files.into_iter().find(|(known, _)| *known == name) else {
        return Code::NotFound.because(format!("the console has no file {name:?}")).into_response();
    };
    let kind = match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        _ => "text/javascript; charset=utf-8",
    };
    (
        [(header::CONTENT_TYPE, kind), (header::CONTENT_SECURITY_POLICY, POLICY), (header::CACHE_CONTROL, "no-cache")],
        text,
    )
        .into_response()
}

pub async fn page() -> Response {
    serve("index.html")
}

pub async fn asset(Path(name): Path<String>) -> Response {
    serve(&name)
}

#[derive(Serialize)]
pub struct Slice {
    vnode: VnodeId,
    pnode: String,
    state: State,
}

/// The ring in a fixed number of slices, whatever its size. A slice shows any vnode in it that is not writable.
pub async fn picture(control: Shared, Path(name): Path<String>) -> Reply<Vec<Slice>> {
    let (_, ring) = control.ring(&name).await?;
    let mut shown: Vec<_> =
        (0..SLICES).map(|at| ring.locate_point(Point::even_start(2 * at + 1, 2 * SLICES)).entry).collect();
    for entry in ring.entries().filter(|entry| entry.state() != State::Writable) {
        shown[((u128::from(entry.start.0) * u128::from(SLICES)) >> 64) as usize] = *entry;
    }
    Ok(Json(
        shown
            .iter()
            .map(|entry| Slice { vnode: entry.id, pnode: ring.owner(entry).name.clone(), state: entry.state() })
            .collect(),
    ))
}
