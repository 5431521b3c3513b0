//! Checks a node's applications and forwards against the rest of the file.

use std::{collections::BTreeMap, path::Path};

use toml::Spanned;

use super::{
    app_file::{AppFile, Kind},
    build::{Context, Draft, Drafts, at},
    fault::{Fault, fault},
    file::ForwardFile,
    spec::{AppSpec, Application, Forward, Program},
};
use crate::{
    protocol::{Name, Origin},
    routing::{short_name, why_malformed},
};

impl Drafts<'_> {
    pub(super) fn named_applications(
        &self,
        node: &Draft<'_>,
        context: &mut Context,
    ) -> Result<BTreeMap<Name, Application>, Fault> {
        let named = |(name, app): (&Spanned<String>, _)| {
            let name = short_name(name.get_ref()).map_err(|cause| fault(at(name), cause))?;
            Ok((name, self.application(node, Some(app), context)?))
        };
        node.file.apps.iter().map(named).collect()
    }

    pub(super) fn application(
        &self,
        node: &Draft<'_>,
        app: Option<&Spanned<AppFile>>,
        context: &mut Context,
    ) -> Result<Application, Fault> {
        let Some(app) = app else { return Ok(AppSpec::Print.into()) };
        let AppFile { kind, answer, keep_names, from } = app.get_ref();
        let spec = match kind {
            Kind::Print => AppSpec::Print,
            Kind::Discard => AppSpec::Discard,
            Kind::Tcp(target) => AppSpec::Tcp(target.clone()),
            Kind::Inbox(path) if path.as_os_str().is_empty() => {
                return Err(fault(at(app), "`inbox` needs a folder"));
            }
            Kind::Inbox(_) if *keep_names && node.file.store.is_none() => {
                let cause =
                    format!("`keep_names` needs a store: add store = \"FOLDER\" to {}", node.name);
                return Err(fault(at(app), cause));
            }
            Kind::Inbox(path) => {
                AppSpec::Inbox { folder: context.locate(path, at(app)), keeps_names: *keep_names }
            }
            Kind::Exec(words) => match words.split_first() {
                Some((name, arguments)) if !name.is_empty() => AppSpec::Exec(Program {
                    name: context.expand(Path::new(name), at(app)).to_string_lossy().into(),
                    arguments: arguments.to_vec(),
                    folder: context.folder.clone(),
                    answers: *answer,
                }),
                _ => return Err(fault(at(app), "`exec` needs a program")),
            },
        };
        let from =
            from.as_ref().map(|origins| origins.iter().map(|origin| self.origin(origin)).collect());
        Ok(Application { spec, from: from.transpose()?, at: at(app) })
    }

    /// An origin that no session can have is a mistake, which would shut its sender out.
    fn origin(&self, written: &Spanned<Origin>) -> Result<Origin, Fault> {
        let origin @ Origin { node, port } = written.get_ref();
        let refuse = |cause| Err(fault(at(written), cause));
        let Some(&position) = self.positions.get(node) else {
            return refuse(format!("`from` names {node}, but there is no [nodes.{node}]"));
        };
        match self.nodes[position].ports.get(port) {
            Some(details) if details.neighbour.is_none() => Ok(origin.clone()),
            _ => refuse(format!(
                "{origin} is no origin: that needs a terminal or a peer outside the file"
            )),
        }
    }
}

pub(super) fn forward(ForwardFile { listen, to }: &ForwardFile) -> Result<Forward, Fault> {
    match why_malformed(to.get_ref()) {
        Some(why) => Err(fault(at(to), format!("this forward leads nowhere: {why}"))),
        None => Ok(Forward {
            listen: listen.get_ref().clone(),
            to: to.get_ref().as_str().into(),
            at: at(listen),
        }),
    }
}
