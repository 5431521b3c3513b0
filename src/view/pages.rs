//! What each path of the admin address gives.

use std::sync::{Arc, Weak};

use bytes::Bytes;
use hyper::{StatusCode, Uri};
use parking_lot::Mutex;
use serde_json::Value;

use super::{Graph, data, surveyor::Surveyor};
use crate::telemetry::{Snapshot, Telemetry};

pub(super) const DRAWING: &str = "/map.svg";
pub(super) const TEXT: &str = "text/plain; charset=utf-8";

/// A content type and a body, or a refusal.
pub(super) type Page = Result<(&'static str, Bytes), (StatusCode, String)>;

pub(super) struct Pages {
    telemetry: Arc<Telemetry>,
    surveyor: Arc<Surveyor>,
    /// The last drawing, and the version of the network that it shows.
    drawing: Mutex<(Weak<Snapshot>, Bytes)>,
}

impl Pages {
    pub(super) fn new(telemetry: Arc<Telemetry>, surveyor: Arc<Surveyor>) -> Self {
        Self { telemetry, surveyor, drawing: Mutex::default() }
    }

    /// The pages that take no work.
    pub(super) fn fixed(path: &str) -> Option<Page> {
        let (kind, text) = match path {
            "/healthz" => (TEXT, "ok\n"),
            "/" => ("text/html; charset=utf-8", include_str!("page/index.html")),
            "/map.css" => ("text/css; charset=utf-8", include_str!("page/map.css")),
            "/map.js" => ("text/javascript; charset=utf-8", include_str!("page/map.js")),
            "/drawing.js" => ("text/javascript; charset=utf-8", include_str!("page/drawing.js")),
            "/viewport.js" => ("text/javascript; charset=utf-8", include_str!("page/viewport.js")),
            _ => return None,
        };
        Some(Ok((kind, text.into())))
    }

    /// The others. This can take a while on a large network.
    pub(super) fn render(&self, uri: &Uri) -> Page {
        let snapshot = self
            .telemetry
            .snapshot()
            .ok_or((StatusCode::SERVICE_UNAVAILABLE, "starting".into()))?;
        let parameter = |name: &str| {
            let mut pairs = form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
            let found = pairs.find(|(key, _)| key == name).map(|(_, value)| value);
            found.ok_or_else(|| {
                (StatusCode::BAD_REQUEST, format!("the parameter `{name}` is missing"))
            })
        };
        let node = || {
            let position = snapshot.network.labelled(&parameter("node")?);
            position.ok_or_else(|| (StatusCode::NOT_FOUND, "there is no such node".into()))
        };
        let json = |value: Value| Ok(("application/json", value.to_string().into()));
        match uri.path() {
            "/metrics" => Ok((
                "text/plain; version=0.0.4; charset=utf-8",
                self.telemetry.encode_metrics().into(),
            )),
            DRAWING => Ok(("image/svg+xml", self.drawing(&snapshot))),
            "/api/state" => json(data::state(&self.telemetry, &snapshot)),
            "/api/status" => {
                self.surveyor.request();
                json(data::status(&snapshot, &self.surveyor.latest()))
            }
            "/api/routes" => json(data::routes(&snapshot, &snapshot.network.nodes[node()?])),
            "/api/path" => {
                json(data::path(&snapshot, &self.surveyor.latest(), node()?, &parameter("to")?))
            }
            _ => Err((StatusCode::NOT_FOUND, "not found".into())),
        }
    }

    fn drawing(&self, snapshot: &Arc<Snapshot>) -> Bytes {
        let (mut drawing, version) = (self.drawing.lock(), Arc::downgrade(snapshot));
        if !drawing.0.ptr_eq(&version) {
            *drawing = (version, Graph::of(&snapshot.network).svg().into());
        }
        drawing.1.clone()
    }
}
