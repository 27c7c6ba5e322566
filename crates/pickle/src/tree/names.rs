//! Naming each tensor by every path that leads to it.

use tensorferry_store::{Error, Limit, Result, TensorMap};

use super::graph::{Access, Graph};

/// The name of a tensor that is itself the root.
const BARE_NAME: &str = "tensor";

impl Graph<'_> {
    pub(super) fn named_tensors(&mut self, root: usize) -> Result<TensorMap> {
        // A few shared lists make billions of paths, so they are counted before any name is kept.
        let (limits, mut count, mut bytes, mut damaged) = (&self.pickle.limits, 0, 0, None);
        self.for_each_path(root, |name, vertex| {
            if damaged.is_none() && matches!(self.vertices[vertex].tensor, Some(Err(_))) {
                damaged = Some((name.to_owned(), vertex));
            }
            (count, bytes) = (count + 1, bytes + name.len() as u64);
            limits.check(Limit::Tensors, count)?;
            limits.check(Limit::HeaderBytes, bytes)
        })?;
        if let Some((name, vertex)) = damaged
            && let Some(error) = self.take_error(vertex)
        {
            return Err(error.in_tensor(&name));
        }
        let mut tensors = TensorMap::new();
        self.for_each_path(root, |name, vertex| match &self.vertices[vertex].tensor {
            Some(Ok(tensor)) => tensors.insert(name, tensor.clone()),
            _ => Ok(()),
        })?;
        Ok(tensors)
    }

    /// The names under `root` of tensors that are only one rank's part.
    pub(super) fn part_names(&self, root: usize) -> Result<Vec<String>> {
        let mut names = Vec::new();
        if self.vertices.iter().any(|vertex| vertex.is_part) {
            self.for_each_path(root, |name, vertex| {
                if self.vertices[vertex].is_part {
                    names.push(name.to_owned());
                }
                Ok(())
            })?;
        }
        Ok(names)
    }

    pub(super) fn take_error(&mut self, vertex: usize) -> Option<Error> {
        self.vertices[vertex].tensor.take_if(|tensor| tensor.is_err())?.err()
    }

    /// A path never passes a vertex twice: going round a cycle finds no tensor that is not named already.
    fn for_each_path(
        &self,
        root: usize,
        mut visit: impl FnMut(&str, usize) -> Result<()>,
    ) -> Result<()> {
        if self.is_tensor(root) {
            return visit(BARE_NAME, root);
        }
        let access = self.access_as_root(root).unwrap_or(Access::Listed);
        let (mut name, mut on_path) = (String::new(), vec![false; self.vertices.len()]);
        let mut path = vec![(root, self.edges(root).iter(), 0)];
        on_path[root] = true;
        while let Some((parent, edges, prefix_len)) = path.last_mut() {
            self.pickle.spend(1)?;
            let Some(edge) = edges.next() else {
                on_path[*parent] = false;
                path.pop();
                continue;
            };
            let Some(child) = self.follow(edge, access).filter(|&child| !on_path[child]) else {
                continue;
            };
            name.truncate(*prefix_len);
            self.write_label(edge, &mut name)?;
            self.pickle.limits.check(Limit::Depth, path.len() as u64)?;
            if self.is_tensor(child) {
                visit(&name, child)?;
            } else {
                name.push('.');
                on_path[child] = true;
                path.push((child, self.edges(child).iter(), name.len()));
            }
        }
        Ok(())
    }
}
