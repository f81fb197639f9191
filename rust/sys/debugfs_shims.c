// SPDX-License-Identifier: GPL-2.0
/* The file operations of kernel_ext::debugfs. Closing a file calls none of its user's code. */

#include <linux/debugfs.h>
#include <linux/module.h>
#include <linux/seq_file.h>

#include "shims.h"

#define MAX_WRITE 128

static int ulp_debugfs_show(struct seq_file *out, void *unused)
{
	const struct ulp_debugfs_callbacks *entry = out->private;

	return entry->show(entry, out);
}

static int ulp_debugfs_open(struct inode *inode, struct file *file)
{
	return single_open(file, ulp_debugfs_show, inode->i_private);
}

static ssize_t ulp_debugfs_write(struct file *file, const char __user *from,
				 size_t len, loff_t *position)
{
	const struct ulp_debugfs_callbacks *entry = file_inode(file)->i_private;
	char text[MAX_WRITE];
	int error;

	if (len > sizeof(text))
		return -EINVAL;
	if (copy_from_user(text, from, len))
		return -EFAULT;
	error = entry->store(entry, text, len);
	return error ? error : (ssize_t)len;
}

static const struct file_operations ulp_debugfs_operations = {
	.owner = THIS_MODULE,
	.open = ulp_debugfs_open,
	.read = seq_read,
	.llseek = seq_lseek,
	.write = ulp_debugfs_write,
	.release = single_release,
};

struct dentry *ulp_debugfs_create_dir(const char *name)
{
	return debugfs_create_dir(name, NULL);
}
EXPORT_SYMBOL_GPL(ulp_debugfs_create_dir);

void ulp_debugfs_create_file(const char *name, umode_t mode,
			     struct dentry *directory,
			     const struct ulp_debugfs_callbacks *entry)
{
	debugfs_create_file(name, mode, directory, (void *)entry,
			    &ulp_debugfs_operations);
}
EXPORT_SYMBOL_GPL(ulp_debugfs_create_file);

void ulp_debugfs_remove(struct dentry *directory)
{
	debugfs_remove(directory);
}
EXPORT_SYMBOL_GPL(ulp_debugfs_remove);
