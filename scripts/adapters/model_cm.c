// SPDX-License-Identifier: GPL-2.0
/* iWARP's connects and listens, as hardware does them. */

#include <linux/async.h>
#include <linux/module.h>
#include <rdma/iw_cm.h>

#include "adapter.h"

/* erdma_create_listen(), on iWARP. */
static bool listens_only_on_ipv4;
module_param(listens_only_on_ipv4, bool, 0644);

static ASYNC_DOMAIN_EXCLUSIVE(connects);

struct connect {
	struct iw_cm_id *id;
	struct iw_cm_conn_param param;
	u8 private_data[];
};

static void run_connect(void *context, async_cookie_t unused)
{
	struct connect *connect = context;
	struct iw_cm_id *id = connect->id;
	struct iw_cm_event event = { .event = IW_CM_EVENT_CONNECT_REPLY };

	event.status = base.iw_connect(id, &connect->param);
	if (event.status)
		id->event_handler(id, &event);
	id->rem_ref(id);
	kfree(connect);
}

/* c4iw_connect() returns at once. iw_cm holds the QP until it has the outcome. */
static int iw_connect(struct iw_cm_id *id, struct iw_cm_conn_param *param)
{
	struct connect *connect;

	if (max(param->ird, param->ord) > adapter->max_rd_atomic)
		return breach(id->device, -EINVAL,
			      "a connect has too many READs\n");
	connect = kmalloc(struct_size(connect, private_data,
				      param->private_data_len),
			  GFP_KERNEL);
	if (!connect)
		return -ENOMEM;
	connect->id = id;
	connect->param = *param;
	connect->param.private_data = memcpy(connect->private_data,
					     param->private_data,
					     param->private_data_len);
	id->add_ref(id);
	async_schedule_domain(run_connect, connect, &connects);
	return 0;
}

void wait_for_connects(void)
{
	async_synchronize_full_domain(&connects);
}

static int iw_create_listen(struct iw_cm_id *id, int backlog)
{
	if (READ_ONCE(listens_only_on_ipv4) &&
	    id->local_addr.ss_family != AF_INET)
		return -EAFNOSUPPORT;
	return base.iw_create_listen(id, backlog);
}

void wrap_cm_verbs(struct ib_device_ops *ops)
{
	ops->iw_create_listen = iw_create_listen;
	if (adapter)
		ops->iw_connect = iw_connect;
}
